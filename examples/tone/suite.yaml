name: complaint-tone
description: The tone assertion needs a judge model, and none is configured, so the gate reports missing evidence. Add `--judge provider/model` to score it.

assertions:
  - {type: not_contains, name: no_blame, value: your fault, ignore_case: true}
  - {type: llm_judge, name: tone, criteria: "Apologises once, sincerely, and says what happens next.", weight: 2}

cases:
  - id: late
    input: My order is a week late.
    output: I'm sorry for the wait. If it isn't with you by Friday, we will send another.
  - id: damaged
    input: The box arrived crushed.
    output: Sorry about that. Send us a photo and we will replace anything that is damaged.
  - id: wrong-size
    input: You sent the wrong size again.
    output: Sizes are listed on the product page.

policy:
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.9}
    - {id: tone, type: evaluator_score, metric: llm_judge, minimum: 75}
