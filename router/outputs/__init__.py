"""From token ids to an answer: detokenising, stop strings and tool-call parsing."""
