"""The former name of `notifications`."""
