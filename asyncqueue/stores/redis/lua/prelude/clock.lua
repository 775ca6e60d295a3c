-- Every script starts here. `now` is the server's time in milliseconds, and `NOW` is its text.
-- TIME gives seconds and microseconds as text, which is cheaper to join than to format anew.

local clock = redis.call('TIME')
local NOW = clock[1] .. string.sub('00000' .. clock[2], -6, -4)
local now = NOW + 0
