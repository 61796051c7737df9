package store;

import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;

/** The line that changes a file holds the file's name, up to a hyphen. */
public class Lines {
    static void inner(int round) {
        if (round % 1000 == 0) new File("hot-" + round).mkdir();
    }

    static void outer(int round) {
        inner(round);
    }

    public static void main(String[] arguments) throws Exception {
        Files.writeString(Path.of("interpreted"), "x");
        Thread thread = new Thread(() -> new File("in_lambda").mkdir());
        thread.start();
        thread.join();
        // Both compilers get to compile these calls, and to inline them.
        for (int round = 0; round < 30_000; round++) outer(round);
    }
}
