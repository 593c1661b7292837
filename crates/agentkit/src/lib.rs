//! A light SDK for LLM agents: Claude, OpenAI Responses and Chat Completions behind one API.
