"""Chat services. Each module implements `ChatService` on a library that is an optional extra."""
