"""What to send and when: text, lengths, traces and arrivals."""
