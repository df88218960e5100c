"""What Responses and Messages share: both spell a turn as a list of typed blocks."""
