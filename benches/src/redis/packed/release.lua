-- KEYS: the node, the allocation. Returns 1 if the allocation was live.
local both = redis.call('MGET', KEYS[1], KEYS[2])
if not both[2] then return 0 end
local cpu, memory = struct.unpack('i4i4', both[1])
local held_cpu, held_memory = struct.unpack('i4i4', both[2])
redis.call('SET', KEYS[1], struct.pack('i4i4', cpu + held_cpu, memory + held_memory))
return redis.call('DEL', KEYS[2])
