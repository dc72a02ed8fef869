"""The codes that `code=` names. Each file defines one, as `CODE`, and is named after it."""
