"""The merge queue: requests, batches, and the tasks that fix a conflict or a failed check."""
