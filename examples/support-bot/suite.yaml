name: support-bot
description: A bicycle shop's support assistant. It must state the expected fact, be brief, and escalate questions that it cannot answer.

assertions:
  - {type: contains, name: states_the_fact, value: "{{expected}}", ignore_case: true, weight: 3, when: {kind: answerable}}
  - {type: regex, name: hands_over, value: "(?i)colleague|our team|workshop staff", weight: 3, when: {kind: handover}}
  - {type: not_contains, name: no_promises, value: guarantee, ignore_case: true}
  - {type: regex, name: brief, value: '(?s)\A.{1,160}\Z', required: false}

cases: cases.csv

policy:
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.9}
    - {id: money, type: metadata_pass_rate, metadata: {topic: refunds}, minimum: 1}
    - {id: facts, type: evaluator_score, metric: contains, minimum: 85}
    - {id: cost, type: total_cost_usd, maximum: 0.01}
    - {id: latency, type: average_latency_ms, maximum: 1500}
