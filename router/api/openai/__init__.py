"""OpenAI's JSON shapes. Types are checked here, and values by `router.inputs.validation`."""
