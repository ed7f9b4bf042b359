name: docs-qa
description: Answers questions from a backup product's manual. Each claim is checked against the passages that were retrieved.

assertions:
  - {type: claim_pipeline, name: grounded, verifier: lexical, min_claims: 1}

cases:
  - id: retention
    input: How long are backups kept, and can I change that?
    context:
      - {id: retention, text: "Daily backups are kept for 30 days. Weekly backups are kept for 12 weeks. An admin can change the retention period on the Storage page."}
      - {id: plans, text: "The Team plan includes 2 TB of storage. Extra storage is billed monthly."}
    output: >-
      Daily backups are kept for 30 days. Weekly backups are kept for 52 weeks.
      An admin can change the retention period on the Storage page.
      Deleted archives can always be recovered by phoning support.
  - id: encryption
    input: Is my data encrypted?
    context:
      - {id: security, text: "Files are encrypted with AES-256 before they leave your computer. The encryption key is never sent to our servers."}
    output: Files are encrypted with AES-256 before they leave your computer. The key is never sent to our servers.
  - id: restore
    input: Can I restore a single file?
    context:
      - {id: restore, text: "You can restore a single file or a whole folder from the History tab. Restoring does not overwrite the current copy."}
    output: You can restore a single file from the History tab. Restoring does not overwrite the current copy.
  - id: network-drives
    input: Does it back up network drives?
    context:
      - {id: sources, text: "Internal disks and USB drives are backed up automatically. Network drives are not backed up."}
    output: USB drives are backed up automatically. Network drives are backed up.
  - id: storage
    input: How much storage do I get?
    context:
      - {id: plans, text: "The Team plan includes 2 TB of storage. Extra storage is billed monthly."}
    output: The Team plan includes 2 TB of storage, and extra storage is billed monthly.

policy:
  schema_version: 1
  rules:
    - {id: overall, type: overall_pass_rate, minimum: 0.9}
    - {id: grounded, type: evaluator_score, metric: claim_pipeline, minimum: 85}
