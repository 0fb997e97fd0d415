"""The native libraries: finding and loading one for a device, and calling its C ABI."""
