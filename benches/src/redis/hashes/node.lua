-- KEYS: the node. With ARGV of millicores and MiB, it makes the node. Returns what is free.
if ARGV[1] then redis.call('HSET', KEYS[1], 'cpu', ARGV[1], 'memory', ARGV[2]) end
return table.concat(redis.call('HMGET', KEYS[1], 'cpu', 'memory'), ' ')
