apiVersion: v2
name: hearth
description: A disaggregated prefill/decode KV-cache cluster for LLM agents
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [llm, inference, kv-cache, gpu]
annotations:
  licenses: Apache-2.0
