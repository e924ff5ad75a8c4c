"""All that knows a digit. Nothing above it needs it to patch, study or report a task."""
