"""What the command line and the dashboard share: diagnosis, selection and wording."""
