"""The questions that fit any task, a file each."""
