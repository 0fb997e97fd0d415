"""The ACLNN operators without CANN. docs/aclnn.md says how it is imitated."""
