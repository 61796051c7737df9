import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;

/**
 * A crash test for `brownout run`. Keep all data in the working directory. The class paths in
 * brownout.toml include the classes that Maven or Gradle has built. Add your libraries there.
 */
@SuppressWarnings("all")
public class Starter {
    static void save(int count) throws Exception {
        // YOUR CODE: save a version of the data that depends on count.
        Files.writeString(Path.of("draft"), "count " + count + "\n");
        sync("draft");
        Files.move(Path.of("draft"), Path.of("state"), StandardCopyOption.ATOMIC_MOVE);
        sync("."); // Remove this line to see a finding.
    }

    static String load() throws Exception {
        // YOUR CODE: open the data as your program does after a restart, and return all of it.
        return Files.readString(Path.of("state"));
    }

    static void sync(String name) throws Exception {
        try (FileChannel channel = FileChannel.open(Path.of(name))) {
            channel.force(true);
        }
    }

    public static void main(String[] arguments) throws Exception {
        if (arguments[0].equals("setup")) {
            save(0);
        } else if (arguments[0].equals("write")) {
            for (int count = 1; count <= 2; count++) {
                save(count);
                System.out.println("saved " + count);
            }
        } else {
            System.out.println(load());
        }
    }
}
