"""A batch that reads other slots and saves snapshots, for the cases. Even sequences resume."""

FORKED_LENGTHS = (70, 9, 33, 0, 5, 4, 6, 3, 2)
FORKED_SLOTS = (1, 2, 3, 4, 5, -1, 6, 7, 16)
FORKS = {
    # A shared slot, a sequence's own, padding, and wild ones of sequences that do not resume.
    "read_indices": (0, 99, 0, 1, 5, 1, -1, 2, 0),
    # At a chunk's end, inside one, twice at one place, within the taps, and at the last token.
    "snapshot_offsets": ((32, 45), (1, 9), (7, 7), (0, 0), (0, 2), (1, 2), (3, 4), (0, 0), (1, 0)),
    "snapshot_indices": (
        (8, 9),
        (10, 11),
        (12, 13),
        (1, 1),
        (1, 14),
        (8, 9),
        (-1, 15),
        (0, 0),
        (17, 0),
    ),
}
