"""What we know of outside libraries, with one module for each.

An adapter never imports an optional library to recognise its objects: a script that has one has imported it.
A module whose name ends in ``_internals`` also uses private parts of its library.
"""
