"""The functions behind `apply`, `preview` and `audit`."""
