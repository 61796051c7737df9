name: brownout
description: Installs brownout, tests what a power cut does to your program's files, and keeps the reports.

inputs:
  args:
    description: The arguments of brownout. Quotes work as in a shell, but variables and globs are not expanded.
    default: run
  working-directory:
    description: The directory in which to run brownout.
    default: .
  version:
    description: The release to install. The default is the version of this action.
    default: ""
  sha256:
    description: The checksum that the static tarball must have. The default is the one in the release's SHA256SUMS.
    default: ""
  release:
    description: An https URL or a directory that holds the release's files. The default is the release in this action's repository.
    default: ""
  artifact:
    description: The name of the artifact that keeps the reports. The default is a new name that starts with "brownout-".
    default: ""
  keep-evidence:
    description: With "true", the artifact also holds the evidence, which contains every file of the tested data.
    default: "false"

outputs:
  status:
    description: The exit status of brownout, which is 0 for a pass, 1 for a failure, and 2 if it could not reach a verdict.
    value: ${{ steps.brownout.outputs.status }}
  reports:
    description: The directory that holds the reports.
    value: ${{ steps.brownout.outputs.reports }}

runs:
  using: composite
  steps:
    # The inputs reach the script as variables, so that no input is ever read as shell code.
    - id: brownout
      shell: bash
      run: '"$GITHUB_ACTION_PATH/packaging/action"'
      env:
        ACTION_REPOSITORY: ${{ github.action_repository }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_VERSION: ${{ inputs.version }}
        INPUT_SHA256: ${{ inputs.sha256 }}
        INPUT_RELEASE: ${{ inputs.release }}
        INPUT_KEEP_EVIDENCE: ${{ inputs.keep-evidence }}
    - if: ${{ !cancelled() && steps.brownout.outputs.reports != '' }}
      uses: actions/upload-artifact@v5
      with:
        name: ${{ inputs.artifact || steps.brownout.outputs.artifact }}
        path: ${{ steps.brownout.outputs.reports }}
        if-no-files-found: ignore
