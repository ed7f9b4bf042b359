name: prompt-change
description: Compares the current prompt with a shorter one that costs a third as much. Open the shorter prompt's run and choose Compare.

targets:
  - {name: current prompt, python: "assistant:answer_with_current_prompt"}
  - {name: shorter prompt, python: "assistant:answer_with_shorter_prompt"}

assertions:
  - {type: contains, name: has-the-fact, value: "{{expected}}", weight: 3}
  - {type: not_contains, name: answers, value: not sure}

cases: cases.csv

policy:
  schema_version: 2
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.7}
    - {id: returns, type: metadata_pass_rate, metadata: {topic: returns}, minimum: 0.9}
    - {id: cost, type: total_cost_usd, maximum: 0.10}
