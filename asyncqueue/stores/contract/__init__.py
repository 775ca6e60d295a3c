"""What every store must do, and the records that cross that boundary."""
