"""All that sidegrad knows of other libraries.

A public module needs its library, and is imported by its own name. A private one imports none.
"""
