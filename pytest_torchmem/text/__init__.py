"""Text that people type or read: units, tables, and suggestions for typos."""
