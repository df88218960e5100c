"""From token ids to an answer: detokenising, stop strings, and the parsing of reasoning and tool calls."""
