import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Returns once both coordinators answer. Their topics are made on first use, which no test should wait for. */
public class KafkaReady {
    public static void main(String[] args) throws Exception {
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", args[0]))) {
            admin.listConsumerGroupOffsets("ready").all().get();
        }
        var bytes = new ByteArraySerializer();
        var config = Map.<String, Object>of("bootstrap.servers", args[0], "transactional.id", "ready");
        try (var producer = new KafkaProducer<>(config, bytes, bytes)) {
            producer.initTransactions();
        }
    }
}
