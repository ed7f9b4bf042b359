name: brand-voice
description: Reviewers rate whether each reply matches the brand voice. The gate is unavailable until they have rated every reply in the review queue.

assertions:
  - {type: length, name: brief, max: 400}
  - type: human
    name: voice
    criteria: Warm and plain, like a colleague who wants to help. No jargon and no blame.
    labels: [too formal, too casual, jargon, blames the customer]
    weight: 2
  - type: human
    name: promise
    criteria: Promises nothing that the context does not allow.
    when: {topic: money}

review: {critical_findings: true}

cases:
  - id: late-parcel
    input: It's been nine days and my kettle still hasn't turned up.
    output: Nine days is too long, and I'm sorry. The courier shows it at your local depot. If it isn't with you by Thursday, tell me and I'll send another.
    metadata: {topic: delivery}
  - id: refund-window
    input: I bought a lamp five weeks ago and never opened it. Can I still send it back?
    expected: Yes. Unopened items can be returned within 60 days for a full refund.
    context:
      - Unopened items can be returned within 60 days for a full refund.
      - Refunds reach the original payment method within five working days.
    output: You can. Unopened things can come back any time in the first 60 days, and the money is with you within five working days.
    metadata: {topic: money}
  - id: wrong-colour
    input: I ordered the green mugs and got blue ones.
    output: Per our fulfilment records, the SKU dispatched corresponds to the variant selected at checkout. Customers are advised to verify their selections prior to purchase.
    metadata: {topic: delivery}
  - id: price-drop
    input: The blanket I bought on Monday is £15 cheaper today. Any chance of the difference?
    context:
      - If a price drops within seven days of purchase, the difference is given as store credit.
    output: That's bad luck on the timing! It's within seven days, so you can have the £15 as store credit. Shall I add it to your account?
    metadata: {topic: money}
  - id: care-advice
    input: Can the cast iron pan go in the dishwasher?
    output: Best not to, as it will rust. Hot water and a brush, dry it well, then a drop of oil. It will outlast us both.
    metadata: {topic: product}

policy:
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.8}
