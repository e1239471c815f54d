"""What every config section is made of. Each part of the trainer declares its own section."""
