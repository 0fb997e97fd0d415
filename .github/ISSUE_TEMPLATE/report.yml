name: Report
description: An error, a wrong result, a slowdown, or a run on new hardware.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole error or warning.
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: How can we reproduce it?
      description: A short program or command, with the model's name and dtype.
      render: python
  - type: textarea
    id: doctor
    attributes:
      label: Output of prefillkit doctor
      description: Run `prefillkit doctor` in the same environment, and paste all that it prints.
      render: text
    validations:
      required: true
