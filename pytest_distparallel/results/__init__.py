"""What a run leaves behind or is told beforehand: reports, known failures and the command."""
