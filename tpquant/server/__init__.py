"""An OpenAI-compatible HTTP server on a `Generator`. It needs the extra `serve`.

Every rank runs driver.py's loop, on the messages that the first rank forwards. That rank also runs app.py in a thread,
which knows no model: protocol.py checks a request, prompts.py and grammar.py prepare it, and replies.py turns its
tokens into text for completions.py or chat.py. weights.py loads new weights, and fingerprint.py names them.
"""
