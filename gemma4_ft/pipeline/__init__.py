"""The way of a record from file to output, shared by validate, convert, inspect and train."""
