"""The result model and its report/v1 form. Nothing here does I/O."""
