"""OpenAI's chat, completions and models endpoints, on Starlette."""
