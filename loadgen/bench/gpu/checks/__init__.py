"""The parts that can find a wrong answer."""
