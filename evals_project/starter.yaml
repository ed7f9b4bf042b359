# yaml-language-server: $schema=suite.schema.json
name: my-first-suite

# With no target, each case's recorded `output` is scored, so this file runs as it is.
# To ask a model instead, set OPENAI_API_KEY (or another provider's key) and uncomment:
#
# target:
#   model: openai/gpt-6-luna
#   prompt: "Answer in one short sentence: {{input}}"
#
# For any other OpenAI-compatible server, name it here and write `model: local/MODEL`:
#
# providers:
#   local: {kind: openai, base_url: "http://127.0.0.1:8080/v1"}

assertions:                      # these apply to every case
  - {type: contains, value: "{{expected}}", ignore_case: true}
  - {type: not_contains, name: no_disclaimer, value: "as an AI", ignore_case: true}

cases:                           # or the path of a CSV, TSV, XLSX, JSON or JSONL file
  - id: capital
    input: What is the capital of France?
    expected: Paris
    metadata: {priority: high}
    output: The capital of France is Paris.
  - id: planet
    input: Which planet is closest to the Sun?
    expected: Mercury
    output: Mercury is closest to the Sun.
  - id: sum
    input: What is 17 + 25? Answer in digits.
    expected: 42
    output: 17 + 25 is 42.

policy:                          # the gate: what must hold for the run to pass
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.9}
    - {id: priority, type: metadata_pass_rate, metadata: {priority: high}, minimum: 1}
