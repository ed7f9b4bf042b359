name: invoice-extraction
description: Extracts JSON from an invoice line. The overall pass rate meets the policy, but European amounts and dates are parsed in US format.

assertions:
  - type: json_schema
    name: shape
    schema:
      type: object
      required: [total, currency, due]
      properties:
        total: {type: number}
        currency: {enum: [USD, EUR, GBP]}
        due: {type: string, pattern: '^\d{4}-\d{2}-\d{2}$'}
  - {type: json_deep_compare, name: fields, expected: "{{expected}}", weight: 3}

cases: cases.jsonl

policy:
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.8}
    - {id: america, type: metadata_pass_rate, metadata: {region: US}, minimum: 0.9}
    - {id: europe, type: metadata_pass_rate, metadata: {region: EU}, minimum: 0.9}
    - {id: latency, type: average_latency_ms, maximum: 1000}
