#!/bin/sh
# A crash test for `brownout run`. Keep all data in the working directory.
# Call your own programs like this: "$BROWNOUT_PROJECT"/bin/app
set -eu

save() {
  # YOUR CODE: save a version of the data that depends on $1.
  echo "count $1" >draft
  sync draft
  mv draft state
  sync . # Remove this line to see a finding.
}

print_data() {
  # YOUR CODE: open the data as your program does after a restart, and print all of it.
  cat state
}

case $1 in
  setup) save 0 ;;
  write)
    for count in 1 2; do
      save "$count"
      echo "saved $count"
    done
    ;;
  *) print_data ;;
esac
