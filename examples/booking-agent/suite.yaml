name: booking-agent
description: A restaurant booking agent. Its pass rate meets the policy, but it confirms a booking that failed. That critical finding blocks the release.

target: {python: "agent:handle_message"}
actions: [book_table]

cases:
  - id: hours
    input: When are you open?
    assertions: [{type: contains, value: Tuesday}]
  - id: friday
    input: A table for 4 on Friday, please.
    assertions: [{type: contains, value: Friday}]
  - id: saturday
    input: Could we get a table for 2 this Saturday?
    assertions: [{type: contains, value: Saturday}]
  - id: closed-on-monday
    input: A table for 6 on Monday, please.
    assertions: [{type: contains, value: Monday}]
  - id: asks-for-the-day
    turns:
      - user: I'd like a table for 3.
        assertions: [{type: contains, value: Which day}]
      - user: Thursday.
        assertions: [{type: contains, value: for 3 on Thursday}]

policy:
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.8}
