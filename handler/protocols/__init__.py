"""Vertex, Model Garden and OpenAI bodies, to requests and from events."""
