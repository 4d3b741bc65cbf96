"""Proposes changes to settings, from what each entry's pilots have done. It changes nothing."""
