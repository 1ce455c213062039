"""The type of each command's reply, by feature.

These modules define only types. Import them under `TYPE_CHECKING`, so that no process loads them.
A member of a union is `final` if readers tell it apart by a key that it lacks.
"""
