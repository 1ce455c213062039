"""The dashboard: `data_source` reads the log, `sections` builds rows, and `app` shows them."""
