"""OpenAI's completions and chat completions: routes, request bodies, and the writers of answers."""
