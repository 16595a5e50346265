"""The coordinator: schedules rounds and adds up what it cannot read."""
