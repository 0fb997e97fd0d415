"""The ACLNN operators without CANN. docs/checks.md says what its imitation cannot show."""
