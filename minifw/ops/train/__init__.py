"""What training adds to a net: updates, schedules, counters and exchanges between ranks."""
