"""What each task does by default, and the recipe that turns a task into a run."""
