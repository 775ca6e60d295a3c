"""What users hold: the app, its tasks, and handles on jobs and queues."""
