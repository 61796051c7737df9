// The next line keeps this file out of `go build ./...` and `go test ./...`.

//go:build ignore

// A crash test for `brownout run`. It can import the packages of your module.
// Keep all data in the working directory.
package main

import (
	"fmt"
	"log"
	"os"
)

func save(count int) {
	// YOUR CODE: save a version of the data that depends on count.
	file, err := os.Create("draft")
	must(err)
	_, err = fmt.Fprintln(file, "count", count)
	must(err)
	must(file.Sync())
	must(file.Close())
	must(os.Rename("draft", "state"))
	directory, err := os.Open(".")
	must(err)
	must(directory.Sync()) // Remove this line to see a finding.
	must(directory.Close())
}

func load() string {
	// YOUR CODE: open the data as your program does after a restart, and return all of it.
	data, err := os.ReadFile("state")
	must(err)
	return string(data)
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	switch os.Args[1] {
	case "setup":
		save(0)
	case "write":
		for count := 1; count <= 2; count++ {
			save(count)
			fmt.Println("saved", count)
		}
	default:
		fmt.Println(load())
	}
}
